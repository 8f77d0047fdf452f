mod observer;
