import pytest

from callboard import tool


class Bank:
    """The world outside. `fates` says what becomes of the next payments once the money has moved."""

    def __init__(self):
        self.paid, self.keys, self.fates = [], [], []

    def tool(self, name="pay", **options):
        def pay(order: str, amount: float = 10) -> str:
            self.paid.append(order)
            if self.fates:
                self.fates.pop(0)()
            return f"receipt {len(self.paid)}"

        return tool(pay, name=name, **options)

    def guarded(self, **options):
        return self.tool(**{"approval": lambda amount: amount > 100} | options)

    def take_back(self, order):
        self.paid.remove(order)


@pytest.fixture
def bank():
    return Bank()
