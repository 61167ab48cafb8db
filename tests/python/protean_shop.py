"""A small Protean application: `protean_shop.py NAME ORDERS STEPS`, run in the folder of its domain.toml.

It raises STEPS events for each order and relays them to Redis. Its handler prints `handled ORDER STEP` for each.
SEQUENTIAL=1 orders the handler by order, and DIE_AT=N ends the process in the middle of its Nth event.
"""

import itertools
import os
import sys

from protean import Domain, handle
from protean.fields import Identifier, Integer
from protean.server import Engine

shop = Domain(name=sys.argv[1], root_path=os.getcwd())
handled = itertools.count(1)


@shop.event(part_of="Order")
class OrderAdvanced:
    order_id = Identifier(required=True)
    step = Integer(required=True)


@shop.aggregate
class Order:
    step = Integer(default=0)

    def advance(self):
        self.step += 1
        self.raise_(OrderAdvanced(order_id=self.id, step=self.step))


@shop.event_handler(part_of=Order, **({"sequential_by": "order_id"} if os.environ.get("SEQUENTIAL") == "1" else {}))
class Billing:
    @handle(OrderAdvanced)
    def bill(self, event):
        if str(next(handled)) == os.environ.get("DIE_AT"):
            os._exit(9)
        print("handled", event.order_id, event.step, flush=True)


def main(orders, steps):
    shop.init(traverse=False)
    with shop.domain_context():
        for number in range(orders):
            order = Order(id=f"o{number}")
            for _ in range(steps):
                order.advance()
            shop.repository_for(Order).add(order)
        Engine(shop).run()


if __name__ == "__main__":
    main(int(sys.argv[2]), int(sys.argv[3]))
