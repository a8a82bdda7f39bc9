"""x"""


def install(installation: object) -> None:
    pass
