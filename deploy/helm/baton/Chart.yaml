apiVersion: v2
name: baton
description: An LLM serving cluster with separate prefill and decode nodes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
