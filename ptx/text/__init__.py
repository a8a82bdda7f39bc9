"""PTX as text: the parser and the printer."""
