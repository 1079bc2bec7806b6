def median(numbers):
    counts = [0] * 2**27
    for number in numbers:
        counts[number] += 1
    return counts.index(1)
