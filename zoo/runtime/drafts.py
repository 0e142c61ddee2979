from zoo.runtime.atomic import drafted

__all__ = ["drafted"]
