"""The write log, which keeps a write from being doubled or dropped when work is done over.

*Work* is a step, a tool call or the sender of a named write, and a *try* is one start of it.

1. A write is known by its name, or else by its work and its content (`identity`).
2. Its intent is recorded before it leaves, and then whether it is done, refused or ambiguous (`outcomes`, `log`).
3. A named write happens once (`writer`, `declared`, `names`).
4. Work that is done over retraces its unnamed writes, or is reviewed (`pairing`, `retracing`, `reviews`).
5. Doubt stops the work, until a lookup or a person settles it (`doubts`, `decisions`).
"""
