import tracemalloc


def write_episodes(path, count):
    """As a long run would have left it, with an info value that every second episode lacks."""
    with path.open("w") as file:
        file.write("time,env_steps,learner_steps,actor,return,length,number,event,info_x\n")
        file.writelines(
            f"{n / 8},{100 * n},{6 * n},{n % 4},{n % 500}.25,100,{n},{10**12 + n}-0,{'1.0' * (n % 2)}\n"
            for n in range(1, count + 1)
        )
    return path


def peak_memory(function):
    """The most bytes that Python and NumPy held at once."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
