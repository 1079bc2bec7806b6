"""The network guard. `socket_module` catches the operations, and `guard` has them decided."""
