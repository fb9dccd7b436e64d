//! Tests of the data layer through its public functions.
