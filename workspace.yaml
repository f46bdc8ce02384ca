# Loads examples/weaving/recipe.yaml, or the recipes that TOKENLOOM_RECIPES names (paths separated by ":").
load_from:
  - python_module:
      module_name: dagster_pipeline.definitions
      location_name: tokenloom
