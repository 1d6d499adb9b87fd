"""BlenderProc in a child process.

`install` and `process` run in the parent. The other modules run on Blender's own Python 3.13, so they may import only
this package, `plumeforge.errors` and `plumeforge.privacy`.
"""
