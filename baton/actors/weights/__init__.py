"""Moving weights from the trainers to the engines. Private."""
