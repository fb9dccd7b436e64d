"""The measurements. README.md lists them, and `run` starts one."""
