"""What `assess` and studies share: the folder, the estimate of cost, the retry when memory runs out, and Ray."""
