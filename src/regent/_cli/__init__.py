"""The ``regent`` command. Each module adds its subcommands, and none imports torch early."""
