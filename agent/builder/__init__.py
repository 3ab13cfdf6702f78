"""The short-lived process that turns a model folder into a release, and a release into a build."""
