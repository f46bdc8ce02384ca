"""`python -m dagster_pipeline` is the `tokenloom` command."""

from dagster_pipeline.cli.main import main

if __name__ == "__main__":
    main(prog_name="tokenloom")
