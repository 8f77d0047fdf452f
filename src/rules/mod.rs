//! What a packet must satisfy, and the catalogue of what can go wrong.
