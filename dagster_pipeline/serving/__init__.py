"""What the Dagster layer needs that is not Dagster: recipes as pipelines, open runs, and the UI's server."""
