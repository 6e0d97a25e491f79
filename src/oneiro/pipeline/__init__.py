"""`improve`: rounds that record episodes, learn from them and measure the result.

A run goes through these modules in order:

1. `resolve` chooses the method, and merges the recipe and the flags into its settings.
2. The method's `plan` checks them against the env and the policy, and shares out the budget.
3. `improve` prepares the run's folder, and `bootstrap` makes a first policy if none was given.
4. `loop` plays the rounds. Each calls the method's `stages`, and may measure the new policy.

The methods are `residual` and `finetune`. Real episodes come from `simulator` or from a person at
a `robot`. A table is a part of the recipe, such as [eval], which holds one stage's settings. An
argument named `source` says where the settings came from, for error messages.
"""
