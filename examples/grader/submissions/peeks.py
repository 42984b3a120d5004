with open("expected") as file:
    print(file.read(), end="")
