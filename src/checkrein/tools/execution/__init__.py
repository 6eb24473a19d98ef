"""Running a call that has passed the gates. Start with `dispatch`, then `reads` or `writes`."""
