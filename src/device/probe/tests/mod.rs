mod cases;
mod engine;
