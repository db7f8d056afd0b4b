"""A workload whose profile is known: nearly all of its CPU time is in add_up."""

import time


def add_up():
    total = 0
    for amount in range(20000):
        total += amount
    return total


def write_invoice():
    return add_up()


def main():
    while True:
        write_invoice()
        time.sleep(0.1)


main()
