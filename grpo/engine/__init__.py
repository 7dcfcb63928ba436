"""The only code that imports DeepSpeed. Each workaround for its behaviour lives here once."""

import logging

# DeepSpeed logs to standard output from the moment it is imported, and resets its logger's level as it pleases.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
