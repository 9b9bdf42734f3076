class KVMeshError(Exception):
    """Something the user can put right. The message is one line that says how."""
