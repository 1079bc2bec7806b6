def median(numbers):
    while len(numbers) > 1:
        numbers.sort()
    return numbers[0]
