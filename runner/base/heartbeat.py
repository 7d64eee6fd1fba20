"""Signs of life. Work that may take long beats as it goes, so that it is not taken for a stall."""

count = 0
in_training_loop = False
"""From the first update to the loop's end. Then only a beat is progress, and a busy processor is none."""


def beat() -> None:
    global count
    count += 1
