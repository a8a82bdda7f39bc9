"""The instruction table: how a form is declared, and how an instruction finds its form."""
