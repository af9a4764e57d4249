//! A client for Muster.
