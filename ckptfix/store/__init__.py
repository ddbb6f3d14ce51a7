"""The only code that changes a user's folder. It works on files and knows nothing about tensors.

These invariants hold at every instant of a change or an undo, and the order of the writes follows from them:

1. An original is never written to, only renamed: it is in the folder or in the backups.
2. The journal is on disk before the first original moves, and says "done" only after the last new file is in.
3. While the folder is a mix of old and new, the gate (a file that its loader can't do without) is not in it.
4. No file is deleted unless it is, byte for byte, one that ckptfix wrote or one that is also in the backups.
5. One process at a time changes a folder, on whichever machine it runs.
"""
