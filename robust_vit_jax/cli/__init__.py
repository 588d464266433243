"""The two programs: their flags, their exit statuses and the settings of their process."""
