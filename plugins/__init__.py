"""The built-in plugins, one method a file. The engine finds them by walking this package."""
