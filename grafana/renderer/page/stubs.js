// Replaces the editor and assistant packages, which Grafana's libraries import but never use here.
export * from "@grafana/runtime/unstable";
export const languages = {};
export const QueryWithAssistantButton = () => null;
export const getDefaultDataSourceInstanceListItem = async ([first]) => first;
