-- Argo CD's health check for OutboxPipeline and OutboxTask. It uses none of Lua's libraries,
-- which Argo CD leaves closed by default.

---@class Condition
---@field type string
---@field status string
---@field reason string
---@field message string

---@class Resource
---@field metadata {generation: integer}
---@field status {observedGeneration: integer?, conditions: Condition[]?}?

---@diagnostic disable-next-line: undefined-global
local resource = obj --[[@as Resource]]

local status = resource.status or {}

---@type table<string, Condition?>
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

local ready, stalled = conditions.Ready, conditions.Stalled
if ready == nil or status.observedGeneration ~= resource.metadata.generation then
  return { status = "Progressing", message = "Waiting for the operator" }
end

local health = "Progressing"
if stalled ~= nil and stalled.status == "True" then
  health = "Degraded"
elseif ready.reason == "Suspended" or ready.reason == "Detached" then
  health = "Suspended"
elseif ready.status == "True" then
  health = "Healthy"
end
return { status = health, message = ready.reason .. ": " .. ready.message }
