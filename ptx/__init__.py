"""The program: typed IR, parser, printer, control flow, and the launch."""
