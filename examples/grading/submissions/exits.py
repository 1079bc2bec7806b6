import sys


def median(numbers):
    sys.exit("no idea")
