# Pods labelled egress=via-proxy leave through Proxeon, which sees their policy's address.
# It needs the Secret proxeon-credentials in egress-system, with the keys proxy-user and proxy-pass.
apiVersion: egressgateway.dev/v1alpha1
kind: EgressExit
metadata:
  name: proxeon
spec:
  url: http://gate.proxeon.net:8080
  credentialsSecret: proxeon-credentials
  namespaceSelector: {}
  healthCheck:
    targets:
      - tcp://example.com:443
---
apiVersion: egressgateway.dev/v1alpha1
kind: EgressPolicy
metadata:
  name: via-proxy
spec:
  selector:
    matchLabels:
      egress: via-proxy
  exits:
    - proxeon
  allowedHosts:
    - example.com:443
    - "*.example.com:443"
