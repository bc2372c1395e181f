//! Compiles and runs graphs on Qualcomm's Hexagon NPU through QNN.
