// scripts/lint selects the files, and sets NODE_PATH to the packages in the build directory.
const { configs } = require('@eslint/js');

module.exports = [
  configs.recommended,
  {
    rules: {
      'no-undef': 'off', // tsc checks names, and has the declarations of the browser's globals.
      eqeqeq: 'error',
      'no-shadow': 'error',
      'no-var': 'error',
      'prefer-const': 'error',
      'no-restricted-properties': ['error',
        ...['innerHTML', 'outerHTML', 'insertAdjacentHTML'].map((property) =>
          ({ property, message: 'Use dom.js, which never parses a string as HTML.' }))],
    },
  },
];
