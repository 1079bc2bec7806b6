"""Turns a refusal into a question, for `--ask` and `on_denial=`. A run that does not ask loads none of this.

Landlock cannot be widened, so an asking run traps every open, and the supervisor performs what a yes has added. A yes
changes nothing but the `Rules` that every handler consults. The handler then acts as if the rule had always been there,
on the copy of the arguments that the question was about.

    asker        which refusals become questions, and which rule a yes adds
    requests     the Python layer's way to have a refusal looked at, before it raises
    freezing     stops every confined thread for the time of a question
    terminal     asks the person at the terminal
    foreground   borrows the terminal from the job, and gives it back
    screen       words and draws the question for the terminal
    application  asks the application

A question is the one thing for which the supervisor's loop blocks. That is safe because the sandbox is frozen
meanwhile, so there is nothing to supervise. The loop's timers are put off by the time that it took.
"""
