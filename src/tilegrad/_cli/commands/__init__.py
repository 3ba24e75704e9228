"""The subcommands of `tilegrad`."""
