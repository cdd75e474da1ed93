"""An in-process service that does not deduplicate, with sync and async effects on it."""

import perdure


class Bank:
    def __init__(self, *errors, **options):
        """Its first calls raise `errors` and do nothing."""
        self.errors, self.paid, self.amounts, self.keys, self.receipts = list(errors), [], [], [], {}
        effect = perdure.effect(**{"lookup": self.find, "name": "pay", **options})

        def pay(who: str, cents: int = 100):
            return self.act(who, cents)

        async def apay(who: str, cents: int = 100):
            return self.act(who, cents)

        self.pay, self.apay = effect(pay), effect(apay)

    def act(self, who, cents=100):
        self.keys.append(key := perdure.idempotency_key())
        if self.errors:
            raise self.errors.pop(0)
        self.paid.append(who)
        self.amounts.append(cents)
        self.receipts[key] = f"paid {who} #{len(self.paid)}"
        return self.receipts[key]

    def find(self, key):
        return perdure.Done(self.receipts[key]) if key in self.receipts else perdure.Absent()
