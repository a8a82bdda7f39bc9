"""A first run on a card: all that would turn what is inferred about it into what is measured."""
