"""The `mhc` command. A subcommand imports torch only when it runs, so that `--help` is quick."""
