# Nodes labelled role=gateway serve eleven addresses on their own link, to every namespace.
apiVersion: egressgateway.dev/v1alpha1
kind: EgressGateway
metadata:
  name: default
spec:
  nodeSelector:
    matchLabels:
      role: gateway
  addresses:
    - 203.0.113.10-203.0.113.20
  namespaceSelector: {}
