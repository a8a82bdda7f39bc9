import ast


class Goto(ast.stmt):
    pass


class Label(ast.stmt):
    pass


def translate(code):
    raise NotImplementedError
