"""This node's view of the cluster, turned into a NodePlan. No I/O."""
