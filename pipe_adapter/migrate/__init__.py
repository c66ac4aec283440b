"""The machinery of ``pipe-adapter migrate``. It imports no torch and runs none of the user's code.

=============================================  ==================================================
``discover``, ``documents``, ``notebook``      find the files, read them and write them back
``nesting``                                    whether a file is too deep to parse
``project``                                    what other files do with this one
``program``, ``scopes``, ``flow``, ``parts``   what a name is bound to, and where a value goes
``references``                                 where a file names the old libraries
``verdict``, ``layers``, ``staging``           whether the native ``Pipe`` computes the same
``imports``, ``calls``, ``rpc``, ``editor``    the changes
``rewrite``, ``files``                         all of that for one file: start reading here
=============================================  ==================================================
"""
