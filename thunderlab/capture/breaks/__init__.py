"""Graph breaks: where a trace ends, the step that runs natively, and how tracing resumes."""
