"""Checks that span a program's launches and copies: races between them, and memory that nothing wrote."""
