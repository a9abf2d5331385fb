# TensorBoard alone.
{}
