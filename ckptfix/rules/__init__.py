"""The defects that any trainer's checkpoint can have, in folders by subject.

Each has a module: its docstring is the explanation, `CODE` is its stable name, and `check` finds it. Rules neither
write nor print, and a fix is plain data.
"""
