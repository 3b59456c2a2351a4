# Pods labelled egress=proxeon reach everything outside the cluster from 203.0.113.10.
apiVersion: egressgateway.dev/v1alpha1
kind: EgressPolicy
metadata:
  name: billing-egress
spec:
  selector:
    matchLabels:
      egress: proxeon
  egressIP: 203.0.113.10
  destinationCIDRs:
    - 0.0.0.0/0
